-- Serves links. The person with fewer ids joins the other, so an id is seldom moved.
local experiment = require('experiment')
local protocol = require('protocol')
local units = require('units')

local WORK_PER_LINK, WORK_PER_ID = 40, 4

local function person_of(unit)
  local decision, time, id = units.latest_of(unit)
  local person = {id = id, aliases = units.aliases_of(id)}
  experiment.work = experiment.work + WORK_PER_LINK + WORK_PER_ID * #person.aliases
  if not decision then return person end
  local round, _, is_cancelled, is_retired = units.standing(decision)
  if is_cancelled then return person end
  person.decision, person.time, person.round = decision, time, round
  person.is_retired = is_retired
  return person
end

-- Of two that have decisions, the one whose decision goes on, and the other. What each has earned
-- must play no part in this.
local function in_order(one, other)
  local is_first = one.round < other.round
  if one.is_retired ~= other.is_retired then is_first = other.is_retired end
  if is_first then return one, other end
  return other, one
end

local function join(person, joiner)
  local kept = person.decision and person or joiner
  if person.decision and joiner.decision then
    local left
    kept, left = in_order(person, joiner)
    if experiment.key.reports then
      require('reports').hand_on_events(left.round, kept.round, kept.time)
    end
  end
  if kept.decision then experiment.set('units', person.id, kept.decision) end
  -- A list with no aliases and the time 0 is as good as none, and tidy.lua frees it.
  if #joiner.aliases > 0 then
    experiment.set('units', joiner.id .. protocol.ALIASES, '0')
  end
  for _, id in ipairs({joiner.id, unpack(joiner.aliases)}) do
    experiment.set('units', id, protocol.ALIAS .. person.id)
    person.aliases[#person.aliases + 1] = id
  end
end

-- From an item to its answer's token.
return function(item)
  local unit, alias = string.match(item, protocol.READ_LINK_ITEM)
  if unit == alias then return protocol.LINKED end
  -- Of two that are alike it is the alias that stays, and so decides who is in the traffic share.
  local person, joiner = person_of(alias), person_of(unit)
  if #joiner.aliases > #person.aliases then person, joiner = joiner, person end
  if person.id ~= joiner.id then
    if #person.aliases + #joiner.aliases + 2 > protocol.MOST_IDS then return protocol.CROWDED end
    join(person, joiner)
  end
  experiment.set('units', person.id .. protocol.ALIASES,
    string.format('%d %s', experiment.now, table.concat(person.aliases, ' ')))
  experiment.set('meta', 'format', protocol.NEWEST_FORMAT)
  return protocol.LINKED
end
