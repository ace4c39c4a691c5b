-- Turns a model's view into the one for a request's context. Its twin, stats/model/segments.py,
-- says how. A row has the pulls and the sum of the scaled rewards, and then for each arm its
-- expected reward and its own.
local protocol = require('protocol')
local log, exp = math.log, math.exp

local LEVEL_START, RATIO_START, LEAST_NOISE = 20, 8, 1e-6
local PULLS, SUM = 1, 2 -- and an arm's are 2 × its number further on
local WORK_PER_CELL = 3

-- Takes a model, the context of serve.lua, and the model's memory.
return function(model, context, memory)
  local settings, changed, blank = context.settings, memory.changed, {}
  local offset, scale, is_evidence = settings.offset, settings.scale, not settings.ignore_missing
  local default = is_evidence and (settings.default - offset) / scale or 0
  for i = 1, 2 + 2 * settings.arms do blank[i] = 0 end

  local by_name = setmetatable({}, {__index = function(known, name)
    known[name] = memory.rows({name}, blank)[1]
    return known[name]
  end})
  -- Everyone's row is the 0th.
  local rows_of = setmetatable({}, {__index = function(known, values)
    local rows = {[0] = by_name.everyone}
    for i, name in ipairs(protocol.segments_of[values]) do rows[i] = by_name[name] end
    known[values] = rows
    return rows
  end})

  -- Everyone's and the context's.
  local function level_in(rows)
    local overall = (rows[0][SUM] + 0.5) / (rows[0][PULLS] + 1)
    local level = overall
    for i = 1, #rows do
      level = level * (rows[i][SUM] + LEVEL_START) / (rows[i][PULLS] * overall + LEVEL_START)
    end
    return overall, level
  end

  local segments = setmetatable({}, {__index = model})
  local view, n, mean, ratio, doubt, shift = nil, {}, {}, {}, {}, {}

  function segments.view(excluded, values)
    local own, rows, arms = model.view(excluded), rows_of[values], settings.arms
    local overall, level = level_in(rows)
    local noise = math.max(own.dispersion * (1 - overall), LEAST_NOISE)
    local start, everyone = RATIO_START * noise, rows[0]
    for arm = 1, arms do
      local earned = everyone[SUM + 2 * arm] + start
      ratio[arm] = earned / (everyone[PULLS + 2 * arm] + start)
      mean[arm], doubt[arm] = level * ratio[arm], 1 / earned
    end
    for i = 1, #rows do
      local row, surprise, room, log_room = rows[i], 0, 1, 0
      for arm = 1, arms do
        local expected = row[PULLS + 2 * arm] * ratio[arm] + start
        local surplus = row[SUM + 2 * arm] + start - expected
        shift[arm] = surplus / expected
        surprise, room = surprise + surplus * surplus / expected, room * expected / start
        if room > 1e200 then room, log_room = 1, log_room + log(room) end -- few logs, no overflow
      end
      local matters = 1 / (1 + exp((log_room + log(room) - surprise / noise) / 2))
      for arm = 1, arms do
        mean[arm] = mean[arm] * (1 + matters * shift[arm])
        doubt[arm] = doubt[arm] + matters / (row[SUM + 2 * arm] + start)
      end
    end
    local own_n = own.n
    for arm = 1, arms do
      if mean[arm] > 1 then mean[arm] = 1 end
      local excess = own_n[arm] * mean[arm] * doubt[arm]
      n[arm] = excess > 1 and own_n[arm] / excess or own_n[arm]
    end
    context.work = context.work + arms * (#rows + 1) * WORK_PER_CELL
    view = view or setmetatable({n = n, mean = mean}, {__index = own})
    return view
  end

  local function add(arm, values, pulls, reward)
    if pulls == 0 and reward == 0 then return end
    local rows, at = rows_of[values], 2 * arm
    local _, level = level_in(rows)
    for i = 0, #rows do
      local row = rows[i]
      -- A cancel takes back the level as it is now, which may be more than its pull added.
      local expected = row[PULLS + at] + pulls * level
      row[PULLS], row[PULLS + at] = row[PULLS] + pulls, expected > 0 and expected or 0
      row[SUM], row[SUM + at] = row[SUM] + reward, row[SUM + at] + reward
      changed[row] = true
    end
  end

  function segments.on_pull(arm, values)
    model.on_pull(arm)
    if is_evidence then add(arm, values, 1, default) end
  end

  function segments.on_cancel(arm, time, values)
    model.on_cancel(arm, time)
    local weight = memory.weight(time)
    if is_evidence then add(arm, values, -weight, -weight * default) end
  end

  function segments.on_reward(arm, reward, earlier, time, values)
    model.on_reward(arm, reward, earlier, time)
    local weight, was = memory.weight(time), earlier and (earlier - offset) / scale or default
    local pulls = (is_evidence or earlier) and 0 or weight
    add(arm, values, pulls, weight * ((reward - offset) / scale - was))
  end

  return segments
end
