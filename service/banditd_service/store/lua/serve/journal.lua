-- This call's log entries. A run of decisions, or of rewards, shares one entry, whose id is the
-- position of its last event.
local entries, entry = {}, nil

local function journal(header, token)
  if not entry or entry[1] ~= header then
    entry = {header}
    entries[#entries + 1] = entry
  end
  entry[#entry + 1] = token
  entry.rounds, entry.events = head.rounds, head.events
end

local function save_journal()
  for _, each in ipairs(entries) do
    local id = string.format('%d-%d', each.rounds, each.events)
    redis.call('XADD', key.log, id, 'e', table.concat(each, ' '))
  end
end

-- Whether the log holds the decision that the call with this stamp made in this round. If a
-- failover lost that call, the round is absent or belongs to a call with another stamp.
local function is_logged(round, its_stamp)
  local found = redis.call('XRANGE', key.log, round, '+', 'COUNT', 1)[1]
  local start = 'd ' .. its_stamp .. ' '
  return found ~= nil and string.sub(found[2][2], 1, #start) == start
end
