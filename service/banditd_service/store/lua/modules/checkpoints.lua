-- Reads what covers all arms or all values, for checkpoints and audits.
local experiment = require('experiment')
local protocol = require('protocol')
local format, key = string.format, experiment.key

local FIELDS_PER_SCAN, ARMS_AT_ONCE = 4000, 1000
local checkpoints = {}

-- All the stored fields and values of a hash, in one list. HGETALL is not in the users' ACLs.
function checkpoints.all_of(hash)
  local all, cursor = {}, '0'
  repeat
    local page = redis.call('HSCAN', hash, cursor, 'COUNT', FIELDS_PER_SCAN)
    for _, text in ipairs(page[2]) do all[#all + 1] = text end
    cursor = page[1]
  until cursor == '0'
  return all
end

-- What extras.lua keeps for so many arms, as one text.
function checkpoints.extras(arms)
  local texts = {}
  for first = 1, arms, ARMS_AT_ONCE do
    local fields = {}
    for arm = first, math.min(first + ARMS_AT_ONCE - 1, arms) do
      fields[#fields + 1] = format(protocol.EXTRAS_FIELD, arm)
    end
    for i, text in ipairs(redis.call('HMGET', key.meta, unpack(fields))) do
      if text then texts[#texts + 1] = format(';%d%s', first + i - 1, text) end
    end
  end
  return table.concat(texts)
end

-- The counts, the extras and the model as of the last event, after the mark of that event.
function checkpoints.latest(arms)
  local head, counts = experiment.head, redis.call('GET', key.counts)
  protocol.read_records(counts, arms)
  local steering = redis.call('HGET', key.meta, 'steering')
  local memory = key.model and table.concat(checkpoints.all_of(key.model), ' ')
  return format(protocol.MARK, head.clock, head.rounds, head.events)
    .. ' ' .. counts .. checkpoints.extras(arms)
    .. ((steering or memory) and '\n' .. (steering or '') .. '\n' .. (memory or '') or '')
end

return checkpoints
