"""Facts about operations, dtypes and record names. Only `schemas.py` loads torch."""
