"""What a team would write without freshrank. These run in an environment of their own, and import none of ours."""
