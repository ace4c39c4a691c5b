-- Fails on a Redis that takes no writes, and passes on one that is merely full.
--
-- KEYS   one that nothing else uses
-- ARGV   how many bytes to write to it and remove again, which tries the disk too
-- reply  Redis's own time, in seconds and microseconds
require('experiment').write_even_when_full()
if ARGV[1] ~= '0' then
  redis.call('SET', KEYS[1], string.rep('-', tonumber(ARGV[1])))
  redis.call('UNLINK', KEYS[1])
end
return redis.call('TIME')
