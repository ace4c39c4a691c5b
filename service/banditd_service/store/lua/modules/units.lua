-- Reads key.units: who a unit is, and its decision.
--
-- Ids that are linked are one *person*. One of them stands for the person and holds the decision,
-- as an id with no links does. The others are its aliases, and each points straight to it.
local experiment = require('experiment')
local protocol = require('protocol')
local match, tonumber = string.match, tonumber

-- A unit's latest decision, cancelled or not, and its time, unless it is too old; and its person.
local function latest_of(unit, is_person)
  local stored = experiment.get('units', unit)
  if not stored then return nil, nil, unit end
  local time = match(stored, protocol.READ_DECISION_TIME)
  if not time then
    local person = not is_person and match(stored, protocol.READ_ALIAS)
    return latest_of(person or protocol.damaged('units'), true)
  end
  time = tonumber(time)
  if experiment.now < time + experiment.settings.unit_ttl then return stored, time, unit end
  return nil, nil, unit
end

-- A decision's round and arm, whether it was cancelled, and whether its arm is retired.
local function standing(decision)
  local _, _, _, round, arm = protocol.read('units', protocol.READ_DECISION, decision)
  round, arm = tonumber(round), tonumber(arm)
  local is_cancelled = experiment.head.cancelled > 0 and require('decisions').cancelled(round)
  local is_retired = experiment.settings.has_retired and not require('ledger').load_arm(arm)
  return round, arm, is_cancelled, is_retired
end

local function aliases_of(person)
  local aliases, listed = {}, experiment.get('units', person .. protocol.ALIASES)
  for alias in string.gmatch(listed or '', protocol.READ_ALIASES) do
    aliases[#aliases + 1] = alias
  end
  return aliases
end

return {latest_of = latest_of, standing = standing, aliases_of = aliases_of}
