-- Removes whatever is left of an experiment. UNLINK frees the memory in the background.
--
-- KEYS   every key that an experiment of its name may have
-- ARGV   none
-- reply  empty
local protocol = require('protocol')
local format = tonumber(redis.pcall('HMGET', KEYS[1], 'format')[1]) -- nil if it was overwritten
if format and format > protocol.NEWEST_FORMAT then return 'newer' end
if redis.call('UNLINK', unpack(KEYS)) == 0 then return 'missing' end
return {}
