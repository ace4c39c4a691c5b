-- Moves the log's start to the next checkpoint once that is old enough, and frees a bounded part
-- of what lies before the start. Each function says whether there is more to do.
--include shared/rewarded
local ENTRIES_PER_STEP, WORDS_PER_STEP = 5000, 1000

local function advance_start(keep_for)
  local checkpoint = redis.call('LINDEX', key.checkpoints, 1)
  if not checkpoint then return false end
  local start, time = string.match(checkpoint, '^((%d+) %S+)')
  if time + keep_for > now then return false end
  redis.call('LPOP', key.checkpoints)
  redis.call('HSET', key.meta, 'log_start', start)
  return true
end

local function free_entries(rounds, events)
  local first_kept = string.format('%d-%d', rounds, events + 1)
  if redis.call('XTRIM', key.log, 'MINID', '~', first_kept, 'LIMIT', ENTRIES_PER_STEP) > 0 then
    return true
  end
  redis.call('XTRIM', key.log, 'MINID', first_kept) -- what the rough trim leaves of one node
  return false
end

local function free_words(rounds, from)
  local first_kept = math.floor((rounds + 1) / ROUNDS_PER_WORD)
  local words = {}
  for word = from, math.min(first_kept, from + WORDS_PER_STEP) - 1 do
    words[#words + 1] = word
  end
  if #words == 0 then return false end
  redis.call('HDEL', key.rewarded, unpack(words))
  redis.call('HSET', key.meta, 'rewarded_from', from + #words)
  return from + #words < first_kept
end

local function trim(keep_for)
  local advanced = advance_start(keep_for)
  local fields = redis.call('HMGET', key.meta, 'log_start', 'rewarded_from')
  local rounds, events = string.match(fields[1], '(%d+)-(%d+)')
  local more_entries = free_entries(rounds, events)
  return free_words(rounds, tonumber(fields[2])) or more_entries or advanced
end
