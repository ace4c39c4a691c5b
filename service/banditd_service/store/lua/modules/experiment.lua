-- The stored experiment that this call is about. Once it is `open`, the module's table has:
--
--   key     its keys by part, such as key.counts
--   now     the experiment's time, in milliseconds
--   head    where its log ends, after `rounds` decisions and `events` others, at time `clock`;
--           its latest `bucket` and `bucket_end`; when its decisions `began`; how many were
--           `cancelled`; when a request was last `withdrawn`
--   unsaved the fields that this call has `set`, by part
--
-- The script adds the `settings` of store/protocol.py, or those of them that it needs, before it
-- requires a module that serves. Such modules add what they cost to `work`. serve.lua has the rest.
--
-- KEYS are the nine that every experiment has, in the order of keys.py, then those of its features.
-- After the ARGV that it describes, every script gets the time that the replica expects of Redis,
-- or 0. It is taken off here. `Clock` in store/scripts.py says why it is sent.
local protocol = require('protocol')

local COMMON_KEYS, ARGUMENTS_AT_ONCE = 9, 4000
local CATCH_UP_PACE, LONGEST_UNTIDIED = 0.9, 120000
local expected = tonumber(table.remove(ARGV))
local prefetched, unsaved, experiment = {}, {}, nil

local key = {
  meta = KEYS[1], counts = KEYS[2], log = KEYS[3], buckets = KEYS[4], cells = KEYS[5],
  rewarded = KEYS[6], units = KEYS[7], requests = KEYS[8], checkpoints = KEYS[9],
}
for i = COMMON_KEYS + 1, #KEYS do key[string.match(KEYS[i], '[^:]+$')] = KEYS[i] end

-- The time in milliseconds, and whether it is Redis's own: just after a step, it is not.
local function server_time()
  local time = redis.call('TIME')
  local now = time[1] * 1000 + math.floor(time[2] / 1000)
  if expected > 0 and math.abs(now - expected) > protocol.STEP then return expected, false end
  return now, true
end

-- A full Redis refuses a script only if its first write is of a kind that takes memory. Upkeep
-- and the kill switch must work then too, so they open with one of the other kind, a no-op.
local function write_even_when_full()
  redis.call('PERSIST', KEYS[1])
end

-- Makes each key a hash that holds only a placeholder, which keeps it from ever being empty.
local function start_hashes(...)
  for _, hash in ipairs({...}) do
    redis.call('UNLINK', hash)
    redis.call('HSET', hash, '-', '-')
  end
end

-- An experiment's time never goes back, though Redis's may. Nor does it stand still: while it is
-- ahead, it runs on slowly from the last tidying, when it was `tidied` and Redis's was `tidied_at`.
local function time_of(clock, tidied, tidied_at)
  local now, is_redis_time = server_time()
  if tidied and tidied_at and tidied > tidied_at and is_redis_time and now > tidied_at then
    tidied = tidied + math.floor(math.min(now - tidied_at, LONGEST_UNTIDIED) * CATCH_UP_PACE)
  end
  return math.max(now, clock, tidied or 0)
end

-- If it cannot be opened, the word to reply with. An `etag` other than '' must be the current one.
-- The first `key_count` KEYS, by default all, must exist: none is ever empty, so one that is absent
-- was lost. If key.meta was overwritten it has no fields, so it too counts as lost.
local function open(etag, key_count)
  local format, current, rounds, events, clock, bucket, bucket_end, began, tidied, tidied_at,
    cancelled, withdrawn = unpack(redis.pcall('HMGET', KEYS[1], 'format', 'etag', 'rounds',
      'events', 'clock', 'bucket', 'bucket_end', 'first_decision', 'tidied', 'tidied_at',
      'cancelled', 'withdrawn'))
  format = tonumber(format)
  if format and format > protocol.NEWEST_FORMAT then return 'newer' end
  local present = redis.call('EXISTS', unpack(KEYS, 1, key_count))
  if present == 0 then return 'missing' end
  if not (format and current) then return 'lost' end
  if etag ~= '' and etag ~= current then return 'stale' end -- its keys may differ too
  if present < (key_count or #KEYS) then return 'lost' end

  local number = protocol.read_number
  experiment.head = {
    rounds = number('meta', rounds), events = number('meta', events),
    clock = number('meta', clock), bucket = number('meta', bucket),
    bucket_end = number('meta', bucket_end), began = began and number('meta', began),
    cancelled = cancelled and number('meta', cancelled) or 0,
    withdrawn = withdrawn and number('meta', withdrawn),
  }
  experiment.now =
    time_of(experiment.head.clock, tidied and number('meta', tidied), tonumber(tidied_at))
end

-- Stores the log's new end, and any more fields and values of key.meta. From then on earlier
-- releases refuse the experiment.
local function save_head(...)
  local head = experiment.head
  redis.call('HSET', key.meta, 'format', protocol.NEWEST_FORMAT,
    'rounds', head.rounds, 'events', head.events, 'clock', experiment.now, ...)
end

-- Reads many fields of one of the hashes at once, which costs a third as much as one by one.
local function prefetch(part, fields)
  if #fields < 2 then return end
  local known = prefetched[part] or {}
  local values = redis.call('HMGET', key[part], unpack(fields))
  for i = 1, #fields do known[fields[i]] = values[i] end
  prefetched[part] = known
end

-- A field of one of the hashes, as this call has left it so far.
local function get(part, field)
  local written, known = unsaved[part], prefetched[part]
  local value = written and written[field] or known and known[field]
  if value == nil then return redis.call('HGET', key[part], field) end
  return value
end

-- It reaches Redis only in `save_fields`.
local function set(part, field, value)
  local written = unsaved[part] or {}
  unsaved[part], written[field] = written, value
end

local function count(field)
  set('meta', field, protocol.read_number('meta', get('meta', field) or 0) + 1)
end

local function save_fields()
  for part, written in pairs(unsaved) do
    local fields = {}
    for field, value in pairs(written) do
      fields[#fields + 1] = field
      fields[#fields + 1] = value
    end
    for first = 1, #fields, ARGUMENTS_AT_ONCE do
      local last = math.min(first + ARGUMENTS_AT_ONCE - 1, #fields)
      redis.call('HSET', key[part], unpack(fields, first, last))
    end
  end
end

-- An empty list with room for 16 arms. One that grew to that size would be reallocated five times.
local function list_by_arm()
  return {nil, nil, nil, nil, nil, nil, nil, nil, nil, nil, nil, nil, nil, nil, nil, nil}
end

experiment = {
  key = key, now = false, head = false, unsaved = unsaved, settings = false, work = 0,
  COMMON_KEYS = COMMON_KEYS, open = open, save_head = save_head, start_hashes = start_hashes,
  prefetch = prefetch, get = get, set = set, count = count, save_fields = save_fields,
  server_time = server_time, write_even_when_full = write_even_when_full, list_by_arm = list_by_arm,
}
return experiment
