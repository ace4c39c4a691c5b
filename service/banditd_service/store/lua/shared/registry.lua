-- The registry: experiments by name, and by when their upkeep is due. A complete registry has
-- the mark in both sets.
local registry = {names = KEYS[1], due = KEYS[2], mark = '!'}

function registry.is_complete()
  return redis.call('ZSCORE', registry.names, registry.mark)
    and redis.call('ZSCORE', registry.due, registry.mark)
end
