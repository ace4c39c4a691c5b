-- One bounded step of retention.
--
-- KEYS   the experiment's
-- ARGV   its etag; its number of arms; how many events the log keeps at least; in milliseconds, how
--        long it keeps them at least, and the lifetimes of a unit and of a decision's reports
-- reply  how many milliseconds the experiment's time has gained on Redis's since the last step;
--        that time; when there will be more to do without another call, or 0; the numbers of
--        buckets, of cells and of events; the time of the latest event
local experiment = require('experiment')
local protocol = require('protocol')
local format = string.format

local ENTRIES_PER_STEP, WORDS_PER_STEP, FIELDS_PER_STEP = 500, 1000, 1000
-- The log is cut only at a checkpoint, so it may outgrow its bound by one part in this many.
local CHECKPOINTS = 16
local PASSES_PER_LIFETIME, UNITS_PER_SPARED_WORD = 8, 8
local STEP_WHILE_AHEAD = 60000 -- of Redis's clock, since its time then runs on only from each step
local arms, events_kept, keep_for = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local unit_ttl, window = tonumber(ARGV[5]), tonumber(ARGV[6])

local refusal = experiment.open(ARGV[1])
if refusal then return refusal end
experiment.settings = {unit_ttl = unit_ttl}
local decisions = require('decisions')
local key, now, head = experiment.key, experiment.now, experiment.head
local all_events, due = head.rounds + head.events, math.huge

-- Whether a time is still to come. The next step is then due by that time.
local function must_wait_until(time)
  if time > now then due = math.min(due, math.ceil(time)) end
  return time > now
end

-- Stores the counts as of the last event, if enough has happened since the last checkpoint.
local function take_checkpoint()
  local last = redis.call('HMGET', key.meta, 'checkpoint_at', 'checkpoint_time')
  local _, time, rounds, events =
    protocol.read('meta', protocol.READ_MARK, (last[2] or '') .. ' ' .. (last[1] or ''))
  if all_events - rounds - events <= events_kept / CHECKPOINTS then return end
  if must_wait_until(time + keep_for / CHECKPOINTS) then return end
  local position = format(protocol.POSITION, head.rounds, head.events)
  redis.call('RPUSH', key.checkpoints, require('checkpoints').latest(arms))
  redis.call('HSET', key.meta, 'checkpoint_at', position, 'checkpoint_time', now)
end

-- Stores both times, from which experiment.lua goes on, and returns what the experiment's gained.
local function mark_time()
  local redis_now, is_redis_time = experiment.server_time()
  local last = redis.call('HMGET', key.meta, 'tidied', 'tidied_at')
  local tidied, tidied_at = tonumber(last[1]), tonumber(last[2])
  redis.call('HSET', key.meta, 'tidied', now, 'tidied_at', is_redis_time and redis_now or '-')
  if now > redis_now + protocol.STEP then must_wait_until(now + STEP_WHILE_AHEAD) end
  if not is_redis_time then return 0 end
  return now - redis_now - (tidied and tidied_at and tidied - tidied_at or 0)
end

-- Moves the log's start to the next checkpoint once that is old enough and far enough back. Like
-- each function that frees something, it says whether there may be more to do.
local function advance_start()
  local checkpoint = redis.call('LINDEX', key.checkpoints, 1)
  if not checkpoint then return false end
  local mark, time, rounds, events = protocol.read('checkpoints', protocol.READ_MARK, checkpoint)
  if all_events - rounds - events < events_kept or must_wait_until(time + keep_for) then
    return false
  end
  redis.call('LPOP', key.checkpoints)
  redis.call('HSET', key.meta, 'log_start', mark)
  return true
end

local function word_of(round)
  return math.floor(round / protocol.ROUNDS_PER_WORD)
end

-- While its decisions may get rewards, a trace of an entry tells them from any that were lost.
local function keep_trace(id, entry)
  local time, nonce, tokens = string.match(entry, protocol.READ_DECISIONS_ENTRY)
  if not time or time + window <= now then return end
  local last = tonumber(string.match(id, protocol.READ_LEADING_NUMBER))
  local first = last - select(2, string.gsub(tokens, ' ', '')) + 1
  for word = word_of(first), word_of(last) do
    local _, traces = decisions.traces_in(word)
    experiment.set('rewarded',
      format(protocol.TRACES_FIELD, word), time .. ' ' .. traces .. decisions.trace_of(nonce))
  end
end

local function free_entries(position)
  local entries = redis.call('XRANGE', key.log, '-', position, 'COUNT', ENTRIES_PER_STEP)
  if #entries == 0 then return false end
  for _, entry in ipairs(entries) do keep_trace(entry[1], entry[2][2]) end
  experiment.save_fields()
  local rounds, events = string.match(entries[#entries][1], '(%d+)-(%d+)')
  redis.call('XTRIM', key.log, 'MINID', format(protocol.POSITION, rounds, events + 1))
  return true
end

-- A unit may report long after the log has gone, and its bit then tells a repeat from a late one.
-- So bits outlive the log and the window for as long as they are few beside the units.
local function free_rewarded_words(rounds, from)
  local spared = math.floor((redis.call('HLEN', key.units) - 1) / UNITS_PER_SPARED_WORD)
  local surplus = redis.call('HLEN', key.rewarded) - 1 - spared
  local most = spared > 0 and math.min(surplus, WORDS_PER_STEP) or WORDS_PER_STEP
  local first_kept, word, fields = word_of(rounds + 1), from, {}
  while word < math.min(first_kept, from + most) do
    if must_wait_until(decisions.traces_in(word) + window) then break end
    fields[#fields + 1], fields[#fields + 2], fields[#fields + 3] =
      word, format(protocol.TRACES_FIELD, word), format(protocol.DEFAULTED_FIELD, word)
    word = word + 1
  end
  if word == from then return false end
  redis.call('HDEL', key.rewarded, unpack(fields))
  redis.call('HSET', key.meta, 'rewarded_from', word)
  return word < first_kept
end

local function trim_log()
  local advanced = advance_start()
  local start, from = unpack(redis.call('HMGET', key.meta, 'log_start', 'rewarded_from'))
  local _, _, rounds, events = protocol.read('meta', protocol.READ_MARK, start)
  return free_entries(format(protocol.POSITION, rounds, events))
    or free_rewarded_words(rounds, protocol.read_number('meta', from)) or advanced
end

-- Adds an expired field of key.units to a list. A list of aliases takes them with it, but stays for
-- as long as its person's decision.
local function add_unit(expired, field)
  local units, person = require('units'), string.match(field, protocol.READ_ALIASES_FIELD)
  if person then
    if units.latest_of(person) then return end
    for _, alias in ipairs(units.aliases_of(person)) do table.insert(expired, alias) end
  end
  table.insert(expired, field)
end

-- Removes the expired fields that match a pattern from one page of a hash. Readers check the time
-- themselves, so this only frees memory. No field is from after `latest`, if that is given.
local function sweep(part, pattern, lifetime, latest)
  if redis.call('HLEN', key[part]) == 1 then return false end
  local state = redis.call('HMGET', key.meta, part .. '_cursor', part .. '_due')
  local cursor = protocol.read('meta', protocol.READ_LEADING_NUMBER, state[1] or '0')
  local next_pass = protocol.read_number('meta', state[2] or 0)
  local pause = math.floor(lifetime / PASSES_PER_LIFETIME)
  if cursor == '0' and latest and next_pass - pause >= latest + lifetime then return false end
  if cursor == '0' and must_wait_until(next_pass) then return false end

  local page = redis.call('HSCAN', key[part], cursor, 'MATCH', pattern, 'COUNT', FIELDS_PER_STEP)
  local fields, expired, add = page[2], {}, part == 'units' and add_unit or table.insert
  for i = 1, #fields, 2 do
    local time = string.match(fields[i + 1], protocol.READ_LEADING_NUMBER)
    if time and time + lifetime <= now then add(expired, fields[i]) end
  end
  for i = 1, #expired, FIELDS_PER_STEP do -- a page may be longer than asked for
    redis.call('HDEL', key[part], unpack(expired, i, math.min(i + FIELDS_PER_STEP - 1, #expired)))
  end
  local is_empty = redis.call('HLEN', key[part]) == 1
  if is_empty then experiment.start_hashes(key[part]) end -- or Redis would keep its table of slots
  if not is_empty then must_wait_until(now + pause) end
  cursor = is_empty and '0' or page[1]
  redis.call('HSET', key.meta, part .. '_cursor', cursor, part .. '_due', now + pause)
  return cursor ~= '0'
end

experiment.write_even_when_full()
local gained = mark_time()
take_checkpoint()
local more = sweep('units', '*', unit_ttl)
more = trim_log() or more
more = sweep('requests', '*', protocol.REQUEST_TTL) or more
if key.reports then more = sweep('reports', '*', window) or more end
if head.cancelled > 0 then -- no unit may outlive the mark that cancels its decision
  local lifetime = math.max(window, redis.call('HLEN', key.units) > 1 and unit_ttl or 0)
  more = sweep('rewarded', 'c*', lifetime, head.clock) or more
end
local buckets = redis.call('ZCARD', key.buckets) - 1
local cells = redis.call('HLEN', key.cells)
  + (key.value_cells and redis.call('HLEN', key.value_cells) or 0)
due = more and now or due < math.huge and due or 0
return {gained, now, due, buckets, cells, all_events, head.clock}
