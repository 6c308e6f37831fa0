"""`ptrt doctor` and `ptrt verify`."""
