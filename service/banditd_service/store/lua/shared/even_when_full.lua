-- A full Redis refuses a script only if its first write is of a kind that takes memory. Upkeep
-- and the kill switch must work then too, so they open with one of the other kind, a no-op.
redis.call('PERSIST', KEYS[1])
