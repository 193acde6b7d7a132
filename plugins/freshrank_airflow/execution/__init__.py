"""The operators. Each starts its work by command line: as a subprocess, through spark-submit, or in pods."""
