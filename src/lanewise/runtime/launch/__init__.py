"""From a call's arguments to the driver, and the generated code that repeats a call."""
