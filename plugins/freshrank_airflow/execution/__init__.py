"""The operators. Each starts its work by command line, as a subprocess or through spark-submit."""
