-- Serves selections. Those that need a new decision, and are enrolled, go on to pulls.lua.
local experiment = require('experiment')
local protocol = require('protocol')
local requests = require('requests')
local units = require('units')
local latest_of, match, sub, tonumber = units.latest_of, string.match, string.sub, tonumber

local MODULUS, MULTIPLIER = 2 ^ 31 - 1, 48271 -- of Park and Miller's generator
local BYTES_OF_A_PERSON = 6 -- of their keyed hash, which is random already

-- A number from 0 to 1, by a text's first bytes. Who is in a traffic share must never change with
-- a release, and so neither must this.
local function lot_of(text, bytes)
  local state = 0
  for i = 1, bytes or #text do state = (state + string.byte(text, i)) * MULTIPLIER % MODULUS end
  return state / MODULUS
end

local settings, head = experiment.settings, experiment.head
local halted, recent_since = settings.halted, experiment.now - protocol.REQUEST_TTL
local traffic, pull = settings.traffic_share, nil

function pull(...) -- its first call loads the module, which then takes its place
  pull = require('pulls')
  return pull(...)
end

local function not_enrolled(excluded)
  return excluded and protocol.NOT_ENROLLED .. excluded.stand_in or protocol.NOT_ENROLLED, true
end

-- A person's hash is keyed by the experiment, so no two experiments enrol the same people. A
-- selection for anyone goes by its request, whose repeat then fares the same with nothing stored.
local function enrol(person, excluded, who)
  if not traffic then return pull(person, excluded, who) end
  experiment.lots = experiment.lots + 1
  local lot = lot_of(person or experiment.lots .. experiment.request, person and BYTES_OF_A_PERSON)
  if lot >= traffic then return not_enrolled(excluded) end
  return pull(person, excluded, who)
end

-- One whose arm is retired has entered, and so gets another whatever the traffic share.
local function reassign(person, excluded, who, round)
  local token = pull(person, excluded, who)
  if settings.listens then
    require('reports').hand_on_events(round, head.rounds, experiment.now)
  end
  return token
end

local function for_unit(unit, excluded, who, is_lookup)
  local decision, time, person = latest_of(unit)
  if decision and (excluded or settings.has_retired or head.cancelled > 0) then
    local round, arm, is_cancelled, is_retired = units.standing(decision)
    if is_cancelled or is_retired and is_lookup then
      decision = nil
    elseif is_retired then
      return reassign(person, excluded, who, round)
    elseif excluded and excluded.arms[arm] then
      return protocol.STAND_IN .. excluded.stand_in
    end
  end
  if decision then
    if time > recent_since then requests.note_repeat(decision) end
    return protocol.STICKY .. decision, time <= recent_since
  end
  if unit == protocol.NO_ID then
    experiment.count('missing_ids')
  elseif not is_lookup then
    return enrol(person, excluded, who)
  end
  return not_enrolled(excluded)
end

local function with_exclusions(item, who, is_lookup)
  local unit, excluded = require('exclusions')(item)
  if not halted then return (unit and for_unit or enrol)(unit, excluded, who, is_lookup) end
  local is_excluded = excluded.arms[tonumber(sub(halted, 2))]
  return is_excluded and protocol.STAND_IN .. excluded.stand_in or halted
end

-- From an item to its answer's token, and whether it is as if the item had never come. `who` is its
-- CONTEXT, if the experiment has segments.
local function serve(item, who, is_lookup)
  if item == protocol.ANYONE then
    if halted then return halted end
    return (traffic and enrol or pull)(nil, nil, who)
  end
  local sign = sub(item, 1, 1)
  if sign == protocol.UNIT then
    if halted then return halted end
    return for_unit(sub(item, 2), nil, who, is_lookup)
  end
  if sign == protocol.ARM then return protocol.FORCED .. sub(item, 2) end
  if sign == protocol.EXCLUDING then return with_exclusions(item, who, is_lookup) end
  if sign == protocol.LOOKUP then return serve(sub(item, 2), who, true) end
  who, item = match(item, protocol.READ_CONTEXT_ITEM)
  return serve(item, who)
end

return serve
