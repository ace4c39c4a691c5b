-- The ledger split by the values of contexts, for audits. It hears of events beside the model.
--
-- Every pull is counted for each of its values. A uniform decision without exclusions also adds to
-- a cell for each value and era, in a slot of time, so that an audit can tell what is ripe.
local experiment = require('experiment')
local protocol = require('protocol')
local format = string.format

local UNIFORM = 1 -- the kind of such a decision
local SLOT = 5 -- numbers: its end, and then pulls, observations, sum and squares
local WORK_PER_CELL = 30

return function(model)
  local settings, breakdown = experiment.settings, setmetatable({}, {__index = model})
  local starts = {} -- the time after which each era began
  for time in string.gmatch(experiment.get('meta', 'cells_since') or '0', '%S+') do
    starts[#starts + 1] = protocol.read_number('meta', time)
  end

  local segments_of, counted = require('contexts').segments_of, {}

  local function read_pulls(segment)
    local text = experiment.get('value_pulls', segment.name) or '[]'
    local by_arm = protocol.read_list('value_pulls', text)
    for arm = #by_arm + 1, settings.arms do by_arm[arm] = 0 end
    segment.pulls, counted[#counted + 1] = by_arm, segment
    return by_arm
  end

  -- Slots by their ends. Those that are ripe become one, which ends at 0. So do the longer slots
  -- of format 2, which end later than any other can.
  local cells = setmetatable({}, {__index = function(known, field)
    local text, slots = experiment.get('value_cells', field) or '[]', {}
    local numbers = protocol.read_list('value_cells', text)
    if #numbers % SLOT ~= 0 then protocol.damaged('value_cells') end
    for i = 1, #numbers, SLOT do
      local age = experiment.now - numbers[i]
      local its_end = age < settings.ripe and age >= -settings.slot and numbers[i] or 0
      local slot = slots[its_end] or {0, 0, 0, 0}
      for j = 1, SLOT - 1 do slot[j] = slot[j] + numbers[i + j] end
      slots[its_end] = slot
    end
    known[field], experiment.work = slots, experiment.work + WORK_PER_CELL
    return slots
  end})

  local function add(arm, time, values, its_pulls, observations, sum, squares)
    time = tonumber(time)
    local era = #starts
    while era > 0 and time <= starts[era] do era = era - 1 end
    if era == 0 then return end
    local ending = era > 1 and format(' %d %d', arm, era - 1) or ' ' .. protocol.numerals[arm]
    local its_end = time - time % settings.slot + settings.slot
    for _, segment in ipairs(segments_of[values]) do
      local slots = cells[segment.name .. ending]
      local slot = slots[its_end] or {0, 0, 0, 0}
      slot[1], slot[2] = slot[1] + its_pulls, slot[2] + observations
      slot[3], slot[4], slots[its_end] = slot[3] + sum, slot[4] + squares, slot
    end
  end

  local function count(arm, time, values, kind, change)
    local own = segments_of[values]
    for i = 1, #own do
      local by_arm = own[i].pulls or read_pulls(own[i])
      by_arm[arm] = by_arm[arm] + change
    end
    if kind == UNIFORM then add(arm, time, values, change, 0, 0, 0) end
  end

  function breakdown.on_pull(arm, values, kind)
    model.on_pull(arm)
    count(arm, experiment.now, values, kind, 1)
  end

  function breakdown.on_cancel(arm, time, values, kind)
    model.on_cancel(arm, time, values)
    count(arm, time, values, kind, -1)
  end

  function breakdown.on_reward(arm, reward, earlier, time, values, kind)
    model.on_reward(arm, reward, earlier, time, values)
    if kind ~= UNIFORM then return end
    local was = earlier or 0
    add(arm, time, values, 0, earlier and 0 or 1, reward - was, reward * reward - was * was)
  end

  function breakdown.save()
    model.save()
    local pattern = '[%d' .. string.rep(',%d', settings.arms - 1) .. ']'
    for _, segment in ipairs(counted) do
      experiment.set('value_pulls', segment.name, format(pattern, unpack(segment.pulls)))
    end
    for field, slots in pairs(cells) do
      local texts = {}
      for its_end, slot in pairs(slots) do
        texts[#texts + 1] = format(protocol.SLOT, its_end, unpack(slot))
      end
      experiment.set('value_cells', field, '[' .. table.concat(texts, ',') .. ']')
    end
  end

  return breakdown
end
