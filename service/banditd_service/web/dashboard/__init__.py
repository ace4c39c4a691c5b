"""The dashboard. Pages are rendered here; the browser only draws and refreshes them."""
