-- The messages that wait for the webhook, and what has been told of each experiment. Times are in
-- milliseconds.
--
-- KEYS   told      a hash: by experiment, a text that only app/notices.py reads. Also the time
--                  !since which there has been a webhook, !until when it lasts if no replica that
--                  has it is heard from, and a !count of the messages
--        unsent    a sorted set of NAME\nNUMBER TIME MESSAGE, which puts each experiment's in order
--        sending   a sorted set of the experiments with unsent messages, by their next attempt
-- ARGV   the name of one of the functions below; that function's arguments
-- reply  what the function returns
local experiment = require('experiment')

local RENEWAL = 60000 -- of !until, so that an idle replica does not keep writing
local told, unsent, sending = unpack(KEYS)
local now = experiment.server_time()
local outbox = {}

local function oldest_of(name)
  local from, to = '[' .. name .. '\n', '(' .. name .. '\v'
  return redis.call('ZRANGEBYLEX', unsent, from, to, 'LIMIT', 0, 1)[1]
end

local function time_left()
  return (tonumber(redis.call('HGET', told, '!until')) or 0) - now
end

-- Since when there is a webhook, or 0; and what has been told.
function outbox.told(name)
  local since, text = unpack(redis.call('HMGET', told, '!since', name))
  return {time_left() > 0 and tonumber(since) or 0, text or ''}
end

-- Replaces what has been told and adds the messages, unless another replica has got there first.
function outbox.tell(name, before, after, ...)
  if outbox.told(name)[2] ~= before then return {0} end
  local count = tonumber(redis.call('HGET', told, '!count')) or 0
  for _, message in ipairs({...}) do
    count = count + 1
    redis.call('ZADD', sending, 'NX', now, name)
    redis.call('ZADD', unsent, 0, string.format('%s\n%012d %d ', name, count, now) .. message)
  end
  redis.call('HSET', told, name, after, '!count', count)
  if after == '' then redis.call('HDEL', told, name) end
  return {1}
end

-- Notes that there is a webhook, and leases the oldest message of up to so many experiments.
-- Returns 1 if the webhook is new, the time, and the messages as they are stored.
function outbox.claim(count, lease, lifetime)
  local left = time_left()
  if left <= 0 then redis.call('HSET', told, '!since', now) end
  if left < lifetime - RENEWAL then redis.call('HSET', told, '!until', now + lifetime) end
  local names, claimed = redis.call('ZRANGEBYSCORE', sending, '-inf', now, 'LIMIT', 0, count), {}
  for _, name in ipairs(names) do
    local message = oldest_of(name)
    claimed[#claimed + 1] = message
    if message then redis.call('ZADD', sending, now + lease, name) end
    if not message then redis.call('ZREM', sending, name) end
  end
  return {left <= 0 and 1 or 0, now, claimed}
end

-- Ends a lease. With a delay the message is tried again, and without one it is removed.
function outbox.release(name, message, delay)
  if oldest_of(name) ~= message then return {} end
  if not delay then redis.call('ZREM', unsent, message) end
  redis.call('ZADD', sending, now + (delay or 0), name)
  return {}
end

experiment.write_even_when_full()
return outbox[ARGV[1]](unpack(ARGV, 2))
