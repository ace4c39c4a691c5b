-- Turns a model's view into the one for a request's context. Its twin, stats/model.py,
-- says how. A row has the pulls and the sum of the scaled rewards, and then for each arm its
-- expected reward and its own.
local experiment = require('experiment')
local memory = require('memory')
local log, exp = math.log, math.exp

local LEVEL_START, RATIO_START, LEAST_NOISE, LEAST_CHANCE = 20, 8, 1e-6, 0.01
local PULLS, SUM = 1, 2 -- and an arm's are 2 × its number further on
local WORK_PER_CELL = 3

-- These four are the hot loops. Their scratch tables go by the place of an arm's reward in a row.

local function rate_arms(everyone, start, ratios, means, doubts)
  for at = SUM + 2, #everyone, 2 do
    local earned = everyone[at] + start
    local ratio = earned / (everyone[at - 1] + start)
    ratios[at] = ratio
    means[at] = ratio
    doubts[at] = 1 / earned
  end
end

local function chance_that_it_matters(row, start, ratios, noise)
  local surprise, room, log_room = 0, 1, 0
  for at = SUM + 2, #row, 2 do
    local expected = row[at - 1] * ratios[at]
    local surplus = row[at] - expected
    expected = expected + start
    surprise = surprise + surplus * surplus / expected
    room = room * expected / start
    if room > 1e200 then room, log_room = 1, log_room + log(room) end -- few logs, no overflow
  end
  return 1 / (1 + exp((log_room + log(room) - surprise / noise) / 2))
end

local function adjust(row, start, ratios, means, doubts, matters)
  for at = SUM + 2, #row, 2 do
    local earned = row[at] + start
    means[at] = means[at] * (1 + matters * (earned / (row[at - 1] * ratios[at] + start) - 1))
    doubts[at] = doubts[at] + matters / earned
  end
end

local function finish(n, mean, most_n, means, doubts, level)
  for arm = 1, #most_n do
    local at = SUM + 2 * arm
    local its_mean, most = level * means[at], most_n[arm]
    if its_mean > 1 then its_mean = 1 end
    local its_n = 1 / (its_mean * doubts[at])
    mean[arm] = its_mean
    n[arm] = its_n < most and its_n or most
  end
end

return function(model)
  local settings, changed, blank = experiment.settings, memory.changed, {}
  local offset, scale, is_evidence = settings.offset, settings.scale, not settings.ignore_missing
  local default = is_evidence and (settings.default - offset) / scale or 0
  for i = 1, 2 + 2 * settings.arms do blank[i] = 0 end

  local segments_of = require('contexts').segments_of
  local everyone, rows = memory.row('everyone', blank), {} -- and the latest context's
  local overall, level -- everyone's level, and that context's

  local function enter(values)
    local segments = segments_of[values]
    overall = (everyone[SUM] + 0.5) / (everyone[PULLS] + 1)
    level = overall
    for i = 1, #segments do
      local segment = segments[i]
      local row = segment.row or memory.row(segment.name, blank)
      rows[i], segment.row = row, row
      level = level * (row[SUM] + LEVEL_START) / (row[PULLS] * overall + LEVEL_START)
    end
  end

  local segments = setmetatable({}, {__index = model})
  local view = {n = {}, mean = {}}
  local ratios, means, doubts = {unpack(blank)}, {unpack(blank)}, {unpack(blank)}

  function segments.view(excluded, values)
    local own = model.view(excluded)
    enter(values)
    local noise = own.dispersion * (1 - overall)
    if noise < LEAST_NOISE then noise = LEAST_NOISE end
    local start = RATIO_START * noise
    rate_arms(everyone, start, ratios, means, doubts)
    for i = 1, #rows do
      local matters = chance_that_it_matters(rows[i], start, ratios, noise) - LEAST_CHANCE
      if matters > 0 then adjust(rows[i], start, ratios, means, doubts, matters) end
    end
    finish(view.n, view.mean, own.n, means, doubts, level)
    experiment.work = experiment.work + settings.arms * (#rows + 1) * WORK_PER_CELL
    view.eligible, view.untried, view.t = own.eligible, own.untried, own.t
    view.outstanding, view.pull_n, view.pull_worth = own.outstanding, own.pull_n, own.pull_worth
    view.variance, view.dispersion = own.variance, own.dispersion
    return view
  end

  -- To the latest context.
  local function add(arm, pulls, reward)
    local at = SUM + 2 * arm
    for i = 0, #rows do
      local row = rows[i] or everyone
      -- A cancel takes back the level as it is now, which may be more than its pull added.
      local expected = row[at - 1] + pulls * level
      row[PULLS], row[at - 1] = row[PULLS] + pulls, expected > 0 and expected or 0
      if reward ~= 0 then row[SUM], row[at] = row[SUM] + reward, row[at] + reward end
      changed[row] = true
    end
  end

  function segments.on_pull(arm)
    model.on_pull(arm)
    if is_evidence then add(arm, 1, default) end -- a pull follows its view
  end

  function segments.on_cancel(arm, time, values)
    model.on_cancel(arm, time)
    local weight = memory.weight(time)
    enter(values)
    if is_evidence then add(arm, -weight, -weight * default) end
  end

  function segments.on_reward(arm, reward, earlier, time, values)
    model.on_reward(arm, reward, earlier, time)
    local weight, was = memory.weight(time), earlier and (earlier - offset) / scale or default
    local pulls = (is_evidence or earlier) and 0 or weight
    local gain = weight * ((reward - offset) / scale - was)
    if pulls == 0 and gain == 0 then return end
    enter(values)
    add(arm, pulls, gain)
  end

  return segments
end
