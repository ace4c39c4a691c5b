"""Selections, rewards and cancels on their way through lua/serve.lua."""
