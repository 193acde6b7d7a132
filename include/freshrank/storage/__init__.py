"""Files and versioned documents, on a local disk, HDFS or S3."""
