-- What is known of earlier decisions: whether each is still there, has a reward, or was cancelled.
local experiment = require('experiment')
local protocol = require('protocol')
local format, head, settings = string.format, experiment.head, experiment.settings

local WORK_PER_LOOKUP = 40

-- A bit for each round, in words. Those that were freed read as clear.
local function bit_field(read, write)
  local word, bits -- the last one used, which is mostly the next one too

  -- Says whether the round's bit was set. Given true or false, it also makes it that.
  return function(round, is_to_be_set)
    local place = round % protocol.ROUNDS_PER_WORD
    local its_word, bit = (round - place) / protocol.ROUNDS_PER_WORD, 2 ^ place
    if its_word ~= word then word, bits = its_word, read(its_word) end
    local was_set = bits % (2 * bit) >= bit
    if is_to_be_set == not was_set then
      bits = was_set and bits - bit or bits + bit
      write(word, bits)
    end
    return was_set
  end
end

-- What stays of a call's nonce once its entry has left the log.
local function trace_of(nonce)
  return format(protocol.TRACE, nonce % protocol.TRACES)
end

-- The time of the latest decision in a word of rounds that has left a trace, and all its traces.
local function traces_in(word)
  local text = experiment.get('rewarded', format(protocol.TRACES_FIELD, word))
  return protocol.read('rewarded', protocol.READ_TRACES, text or '0 ')
end

local function bucket_of(round)
  if round >= head.bucket then return head.bucket end
  local found = redis.call('ZREVRANGEBYSCORE', experiment.key.buckets, round, 0, 'LIMIT', 0, 1)
  return tonumber((protocol.read('buckets', protocol.READ_BUCKET, found[1])))
end

-- The decisions of one call have one stamp and one bucket, and are late or lost only together.
local buckets = {}

-- By the log, or by the trace that tidy.lua keeps of an entry that it frees.
local function was_made(stamp, round_text)
  local found = redis.call('XRANGE', experiment.key.log, round_text, '+', 'COUNT', 1)[1]
  local start = format(protocol.DECISIONS_ENTRY, stamp, '')
  if found and string.sub(found[2][2], 1, #start) == start then return true end
  local _, traces = traces_in(math.floor(round_text / protocol.ROUNDS_PER_WORD))
  return string.find(traces, trace_of(string.match(stamp, '%d+$')), 1, true)
end

-- A decision's bucket, unless its window has closed, and whether a failover lost it. Its arm or
-- its round is then absent, or the round has another call's stamp. One that `is_stored` was read
-- from Redis, and so its round cannot have been lost.
local function locate(stamp, time, round_text, arm, is_stored)
  if require('ledger').load_arm(arm) == nil then return nil, true end
  if buckets[stamp] or experiment.now >= time + settings.window then return buckets[stamp] end
  experiment.work = experiment.work + WORK_PER_LOOKUP
  if not (is_stored or was_made(stamp, round_text)) then return nil, true end
  buckets[stamp] = bucket_of(tonumber(round_text))
  return buckets[stamp]
end

-- What ends the log's token for a reward or a cancel.
local function origin(time, values)
  return (settings.fades or settings.attributes) and format(protocol.ORIGIN, time, values) or ''
end

local function lost()
  experiment.found_lost = true
  return protocol.LOST
end

local function plain_bits(pattern)
  local field
  return bit_field(function(word)
    field = format(pattern, word)
    return protocol.read_number('rewarded', experiment.get('rewarded', field) or 0)
  end, function(_, bits)
    experiment.set('rewarded', field, bits)
  end)
end

-- Whether it has a reward, and whether that has so far only been the default.
local rewarded, defaulted = plain_bits('%d'), plain_bits(protocol.DEFAULTED_FIELD)

-- Notes that a decision is reported to be worth this. Says whether that is its first report,
-- and whether it is the first that differs from the default.
local function note_reward(round, worth)
  local is_default = worth == settings.default
  if rewarded(round, true) then return false, not is_default and defaulted(round, false) end
  if is_default then defaulted(round, true) end
  return true, not is_default
end

local function has_earned(round)
  return rewarded(round) and not defaulted(round)
end

-- A unit's decision is not known by its id, so it is these bits that make a unit forgotten.
local cancelled = bit_field(function(word)
  local text = experiment.get('rewarded', format(protocol.CANCELLED_FIELD, word))
  local _, bits = protocol.read('rewarded', protocol.READ_TIMED, text or '0 0')
  return tonumber(bits)
end, function(word, bits)
  experiment.set('rewarded',
    format(protocol.CANCELLED_FIELD, word), format(protocol.TIMED, experiment.now, bits))
end)

return {
  locate = locate, origin = origin, lost = lost, trace_of = trace_of, traces_in = traces_in,
  rewarded = rewarded, note_reward = note_reward, has_earned = has_earned, cancelled = cancelled,
}
