-- Removes whatever is left of an experiment. UNLINK frees the memory in the background.
--include shared/keys
if redis.call('UNLINK', unpack(KEYS)) == 0 then return 'missing' end
return {}
