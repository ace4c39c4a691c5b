-- The ledger split by time. A bucket is named by its first round, and has a cell for each arm and
-- kind (see protocol.KINDS). An addition to a cell is {pulls, observations, sum, squares}.
-- Each function takes the context of experiment.lua.
local experiment = require('experiment')
local protocol = require('protocol')
local format = string.format

local history = {}

-- The bucket for a round that is decided now. If it is a new one, also its entry for key.buckets.
function history.bucket_for_new(context, round)
  local head, now, settings = context.head, context.now, context.settings
  local room = math.max(protocol.PERIOD_DECISIONS, round * protocol.SHARE_OF_AGE)
  if now < head.bucket_end and round - head.bucket < room then return head.bucket end
  redis.call('ZCARD', context.key.buckets) -- fails now, not half-way through saving, if overwritten
  head.began = head.began or now
  local width = math.floor((now - head.began) * protocol.SHARE_OF_AGE)
  head.bucket = round
  head.bucket_end = now + math.min(math.max(width, protocol.NARROWEST), settings.widest)
  return round, format(protocol.BUCKET, round, now, head.bucket_end, settings.stretch)
end

function history.save_bucket(context, entry)
  local head = context.head
  redis.call('ZADD', context.key.buckets, head.bucket, entry)
  redis.call('HSET', context.key.meta,
    'bucket', head.bucket, 'bucket_end', head.bucket_end, 'first_decision', head.began)
end

function history.bucket_of(context, round)
  if round >= context.head.bucket then return context.head.bucket end
  local found = redis.call('ZREVRANGEBYSCORE', context.key.buckets, round, 0, 'LIMIT', 0, 1)
  return tonumber((protocol.read('buckets', protocol.READ_BUCKET, found[1])))
end

-- The named cells with these additions, as fields and values for HSET. It writes nothing.
function history.cells_after(context, names, additions)
  local old, fields = redis.call('HMGET', context.key.cells, unpack(names)), {}
  for i, add in ipairs(additions) do
    local pulls, observations, sum, squares =
      protocol.read('cells', protocol.READ_CELL, old[i] or '0 0 0 0')
    fields[2 * i - 1] = names[i]
    fields[2 * i] =
      format(protocol.CELL, pulls + add[1], observations + add[2], sum + add[3], squares + add[4])
  end
  return fields
end

-- The counts, the extras and the model as of the last event, after the mark of that event.
function history.checkpoint(context, arms)
  local head, counts = context.head, redis.call('GET', context.key.counts)
  protocol.read_records(counts, arms)
  local steering = redis.call('HGET', context.key.meta, 'steering')
  local memory = context.key.model and table.concat(experiment.get_all(context, 'model'), ' ')
  return format(protocol.MARK, head.clock, head.rounds, head.events)
    .. ' ' .. counts .. require('extras').of_all(context, arms)
    .. ((steering or memory) and '\n' .. (steering or '') .. '\n' .. (memory or '') or '')
end

-- What stays of a call's nonce once its entry has left the log.
function history.trace_of(nonce)
  return format(protocol.TRACE, nonce % protocol.TRACES)
end

-- The time of the latest decision in a word of rounds that has left a trace, and all its traces.
function history.traces_in(context, word)
  local text = experiment.get(context, 'rewarded', format(protocol.TRACES_FIELD, word))
  return protocol.read('rewarded', protocol.READ_TRACES, text or '0 ')
end

return history
