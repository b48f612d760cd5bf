"""The interpreter that traces a function's statements, and watches the Python objects that it reads."""
