"""All that knows Redis: keys, connections and Lua."""
