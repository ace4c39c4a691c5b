-- Turns a model's view into the one for a request's context. Its twin, stats/model/segments.py,
-- says how. A row has the pulls and the sum of the scaled rewards, and then for each arm its
-- expected reward and its own.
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

  local function read(name) return memory.rows({name}, blank)[1] end
  local everyone, rows_of = read('everyone'), require('by_values')(context, read)

  -- Everyone's and the context's.
  local function level_in(rows)
    local overall = (everyone[SUM] + 0.5) / (everyone[PULLS] + 1)
    local level = overall
    for i = 1, #rows do
      local row = rows[i]
      level = level * (row[SUM] + LEVEL_START) / (row[PULLS] * overall + LEVEL_START)
    end
    return overall, level
  end

  -- These two are the hot loops. Their tables go by the place of an arm's own reward in a row.

  -- Fills in by how much each arm departs in one value, and gives the chance that this is real.
  local function departure(row, ratios, start, noise, shifts)
    local surprise, room, log_room = 0, 1, 0
    for at = SUM + 2, #row, 2 do
      local expected = row[at - 1] * ratios[at] + start
      local surplus = row[at] + start - expected
      local shift = surplus / expected
      shifts[at] = shift
      surprise = surprise + surplus * shift
      room = room * expected / start
      if room > 1e200 then room, log_room = 1, log_room + log(room) end -- few logs, no overflow
    end
    return 1 / (1 + exp((log_room + log(room) - surprise / noise) / 2))
  end

  local function apply(row, matters, start, shifts, means, doubts)
    for at = SUM + 2, #row, 2 do
      means[at] = means[at] * (1 + matters * shifts[at])
      doubts[at] = doubts[at] + matters / (row[at] + start)
    end
  end

  local segments = setmetatable({}, {__index = model})
  local view = {n = {}, mean = {}}
  local scratch = {{unpack(blank)}, {unpack(blank)}, {unpack(blank)}, {unpack(blank)}}

  function segments.view(excluded, values)
    local own, rows, all = model.view(excluded), rows_of[values], everyone
    local ratios, shifts, means, doubts = scratch[1], scratch[2], scratch[3], scratch[4]
    local overall, level = level_in(rows)
    local noise = math.max(own.dispersion * (1 - overall), LEAST_NOISE)
    local start = RATIO_START * noise
    for at = SUM + 2, #all, 2 do
      local earned = all[at] + start
      local ratio = earned / (all[at - 1] + start)
      ratios[at], means[at], doubts[at] = ratio, level * ratio, 1 / earned
    end
    for i = 1, #rows do
      apply(rows[i], departure(rows[i], ratios, start, noise, shifts), start, shifts, means, doubts)
    end

    local own_n, n, mean = own.n, view.n, view.mean
    for arm = 1, settings.arms do
      local at, most = SUM + 2 * arm, own_n[arm]
      local its_mean = means[at]
      if its_mean > 1 then its_mean = 1 end
      local excess = most * its_mean * doubts[at]
      mean[arm], n[arm] = its_mean, excess > 1 and most / excess or most
    end
    context.work = context.work + settings.arms * (#rows + 1) * WORK_PER_CELL
    view.eligible, view.untried, view.t = own.eligible, own.untried, own.t
    view.variance, view.dispersion = own.variance, own.dispersion
    return view
  end

  local function add(arm, values, pulls, reward)
    if pulls == 0 and reward == 0 then return end
    local rows, at = rows_of[values], 2 * arm
    local _, level = level_in(rows)
    for i = 0, #rows do
      local row = rows[i] or everyone
      -- A cancel takes back the level as it is now, which may be more than its pull added.
      local expected = row[PULLS + at] + pulls * level
      row[PULLS], row[PULLS + at] = row[PULLS] + pulls, expected > 0 and expected or 0
      if reward ~= 0 then row[SUM], row[SUM + at] = row[SUM] + reward, row[SUM + at] + reward end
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
