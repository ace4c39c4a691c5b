"""`banditd serve --workers N`: one replica as a parent process and N workers that share its ports.

The parent serves no calls. It holds the ports and the private Redis, replaces workers that end, and
writes the metrics page. Each worker is a new interpreter, since gRPC does not survive a fork.
"""
