"""Runs `async def` code for a synchronous worker, on one event loop for each process."""
