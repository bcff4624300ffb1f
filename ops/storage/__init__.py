"""The one file format for saved actors, checkpoints and caches. No asyncio."""
