"""How a request reaches a model inside an export: its raw values, their encoding, and the tables looked up."""
