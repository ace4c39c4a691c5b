-- What is known of earlier decisions: whether each is still there, has a reward, or was cancelled.
local experiment = require('experiment')
local history = require('history')
local protocol = require('protocol')
local format = string.format

local WORK_PER_LOOKUP = 40

-- A bit for each round, in words. Those that were freed read as clear.
local function bit_field(read, write)
  local word, bits -- the last one used, which is mostly the next one too

  -- Says whether the round's bit was set, and sets it if asked to.
  return function(round, is_to_be_set)
    local place = round % protocol.ROUNDS_PER_WORD
    local its_word, bit = (round - place) / protocol.ROUNDS_PER_WORD, 2 ^ place
    if its_word ~= word then word, bits = its_word, read(its_word) end
    if bits % (2 * bit) >= bit then return true end
    if is_to_be_set then
      bits = bits + bit
      write(word, bits)
    end
    return false
  end
end

local function open(context)
  -- The decisions of one call have one stamp and one bucket, and are late or lost only together.
  local buckets = {}

  -- For a decision in its window. Nil if a failover lost it: its round is then absent, or has
  -- another call's stamp. One that `is_stored` was read from Redis, and so cannot have been lost.
  local function find_bucket(stamp, round_text, is_stored)
    context.work = context.work + WORK_PER_LOOKUP
    if not is_stored then
      local found = redis.call('XRANGE', context.key.log, round_text, '+', 'COUNT', 1)[1]
      local start = format(protocol.DECISIONS_ENTRY, stamp, '')
      if not found or string.sub(found[2][2], 1, #start) ~= start then return nil end
    end
    buckets[stamp] = history.bucket_of(context, tonumber(round_text))
    return buckets[stamp]
  end

  -- What ends the log's token for a reward or a cancel.
  local function origin(time, values)
    local settings = context.settings
    return (settings.fades or settings.attributes) and format(protocol.ORIGIN, time, values) or ''
  end

  local function lost()
    context.found_lost = true
    return protocol.LOST
  end

  local rewarded = bit_field(function(word)
    return protocol.read_number('rewarded', experiment.get(context, 'rewarded', word) or 0)
  end, function(word, bits)
    experiment.set(context, 'rewarded', word, bits)
  end)

  -- A unit's decision is not known by its id, so it is these bits that make a unit forgotten.
  local cancelled = bit_field(function(word)
    local text = experiment.get(context, 'rewarded', format(protocol.CANCELLED_FIELD, word))
    local _, bits = protocol.read('rewarded', protocol.READ_TIMED, text or '0 0')
    return tonumber(bits)
  end, function(word, bits)
    experiment.set(context, 'rewarded',
      format(protocol.CANCELLED_FIELD, word), format(protocol.TIMED, context.now, bits))
  end)

  return {
    buckets = buckets, find_bucket = find_bucket, origin = origin, lost = lost,
    rewarded = rewarded, cancelled = cancelled,
  }
end

-- Takes the context of serve.lua. All modules of one call get the same table.
return function(context)
  context.decisions = context.decisions or open(context)
  return context.decisions
end
