"""Files on HDFS or S3, reached through the few methods of `Path` that freshrank needs."""

from freshrank.remote.location import Location, Remote, is_url, locate

__all__ = ["Location", "Remote", "is_url", "locate"]
