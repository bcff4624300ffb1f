"""Plain synchronous numpy. No asyncio."""
