-- Tries each command that the other scripts use.
--
-- KEYS   one that nothing else uses
-- ARGV   none
-- reply  a pair for each command that failed: its name and the error, which may be only WRONGTYPE
local key = KEYS[1]
local CALLS = {
  {'EXISTS'}, {'GET'}, {'GETRANGE', 0, 0}, {'SET', '-'}, {'SETRANGE', 0, '-'}, {'STRLEN'},
  {'HDEL', '-'}, {'HGET', '-'}, {'HLEN'}, {'HMGET', '-'}, {'HSCAN', 0}, {'HSET', '-', '-'},
  {'LINDEX', 0}, {'LPOP'}, {'RPUSH', '-'},
  {'XADD', '1-1', '-', '-'}, {'XRANGE', '-', '+'}, {'XTRIM', 'MINID', 0},
  {'ZADD', 0, '-'}, {'ZCARD'}, {'ZRANGE', 0, 0}, {'ZRANGEBYLEX', '-', '+'},
  {'ZRANGEBYSCORE', 0, 0}, {'ZREM', '-'}, {'ZREVRANGEBYSCORE', 0, 0}, {'ZSCORE', '-'},
  {'UNLINK'},
}

require('experiment').write_even_when_full()
local failed = {}
for _, call in ipairs(CALLS) do
  local reply = redis.pcall(call[1], key, unpack(call, 2))
  if type(reply) == 'table' and reply.err then failed[#failed + 1] = {call[1], reply.err} end
end
return failed
