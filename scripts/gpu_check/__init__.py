"""scripts/check-gpu. It uses the standard library alone, so that it runs where nothing can be installed."""
