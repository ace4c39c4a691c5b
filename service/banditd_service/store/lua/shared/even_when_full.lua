-- A full Redis refuses a script only if its first write is of a kind that takes memory. Upkeep is
-- what frees memory, so it opens with a write of the other kind, which changes nothing.
redis.call('PERSIST', KEYS[1])
