-- Serves selections. Those that need a new decision go on to pulls.lua.
local experiment = require('experiment')
local protocol = require('protocol')
local requests = require('requests')
local match, sub, tonumber = string.match, string.sub, tonumber

local selections = {}

-- A unit's latest decision, cancelled or not, and its time, unless it is too old.
local function latest_of(context, unit)
  local decision = experiment.get(context, 'units', unit)
  if not decision then return nil end
  local time = tonumber(match(decision, protocol.READ_DECISION_TIME) or protocol.damaged('units'))
  if context.now < time + context.settings.unit_ttl then return decision, time end
end
selections.latest_of = latest_of

-- Takes the context of serve.lua, and a function that gives the model. Returns a function from an
-- item to its answer's token, and whether that is only a unit's old decision.
function selections.open(context, open_model)
  local settings, head = context.settings, context.head
  local halted, recent_since = settings.halted, context.now - protocol.REQUEST_TTL
  local pull, read_exclusions

  function pull(...)
    pull = require('pulls')(context, open_model())
    return pull(...)
  end

  -- Whether a unit may keep this decision, and its arm.
  local function stands(decision)
    local _, _, _, round, arm = protocol.read('units', protocol.READ_DECISION, decision)
    arm = tonumber(arm)
    if settings.has_retired and not require('ledger')(context).load_arm(arm) then return false end
    return head.cancelled == 0 or not require('decisions')(context).cancelled(tonumber(round)), arm
  end

  local function for_unit(unit, excluded, who)
    local decision, time = latest_of(context, unit)
    if not decision then return pull(unit, excluded, who) end
    if excluded or settings.has_retired or head.cancelled > 0 then
      local is_kept, arm = stands(decision)
      if not is_kept then return pull(unit, excluded, who) end
      if excluded and excluded.arms[arm] then return protocol.STAND_IN .. excluded.stand_in end
    end
    if time > recent_since then requests.note_repeat(context, decision) end
    return protocol.STICKY .. decision, time <= recent_since
  end

  local function with_exclusions(item, who)
    read_exclusions = read_exclusions or require('exclusions')(context)
    local unit, excluded = read_exclusions(item)
    if not halted then return (unit and for_unit or pull)(unit, excluded, who) end
    local is_excluded = excluded.arms[tonumber(sub(halted, 2))]
    return is_excluded and protocol.STAND_IN .. excluded.stand_in or halted
  end

  -- `who` is its CONTEXT, if the experiment has segments.
  local function serve(item, who)
    if item == protocol.ANYONE then return halted or pull(nil, nil, who) end
    local sign = sub(item, 1, 1)
    if sign == protocol.UNIT then
      if halted then return halted end
      return for_unit(sub(item, 2), nil, who)
    end
    if sign == protocol.ARM then return protocol.FORCED .. sub(item, 2) end
    if sign == protocol.EXCLUDING then return with_exclusions(item, who) end
    who, item = match(item, protocol.READ_CONTEXT_ITEM)
    return serve(item, who)
  end

  return serve
end

return selections
