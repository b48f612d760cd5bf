"""`lw.copy`, by threads, `cp.async` or TMA."""
