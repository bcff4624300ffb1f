"""Files at URLs: requests, retries and uploads."""
