"""The rules for what a run learns and which version may go live. They are pure: they use no state and no client."""
