"""How a user's function is called: steps, fusion, retries, and calls in parallel."""
