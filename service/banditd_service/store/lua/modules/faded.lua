-- The ledger's counts with each decision at its weight, which a model sees in their place.
-- Its twin is in stats/model.py.
local experiment = require('experiment')
local ledger = require('ledger')
local memory = require('memory')
local protocol = require('protocol')

local PULLS, OBSERVATIONS, SUM, PRIOR = 1, 2, 3, 4 -- an arm's row; the last is its prior's weight
local BLANK = {0, 0, 0, 1}

local settings = experiment.settings
local rows, pulls, observations, sums = {}, {}, {}, {}
local faded = {pulls = pulls, observations = observations, sums = sums, total = 0}

local function show(arm)
  local row, before = rows[arm], pulls[arm] or 0
  local has_reports = row[OBSERVATIONS] >= protocol.LEAST_WEIGHT
  pulls[arm] = row[PULLS] >= protocol.LEAST_WEIGHT and row[PULLS] or 0
  observations[arm] = has_reports and row[OBSERVATIONS] or 0
  sums[arm] = has_reports and row[SUM] or 0
  faded.total = faded.total + (pulls[arm] - before)
end

local function load(first, last)
  local names = {}
  for arm = first, last do
    if not rows[arm] then names[#names + 1] = protocol.numerals[arm] end
  end
  for _, row in ipairs(memory.rows(names, BLANK)) do
    local arm = tonumber(row.name)
    rows[arm] = row
    show(arm)
  end
end

local function add(arm, its_pulls, its_observations, its_sum)
  if not rows[arm] then load(arm, arm) end
  local row = rows[arm]
  row[PULLS], row[OBSERVATIONS] = row[PULLS] + its_pulls, row[OBSERVATIONS] + its_observations
  row[SUM], memory.changed[row] = row[SUM] + its_sum, true
  show(arm)
end

function faded.load_active_arms()
  load(1, settings.arms)
  return ledger.load_active_arms()
end

function faded.mean(arm)
  local n = settings.ignore_missing and observations[arm] or pulls[arm]
  if n == 0 then return settings.default end
  return (sums[arm] + (n - observations[arm]) * settings.default) / n
end

function faded.prior_weight(arm) return rows[arm][PRIOR] end

-- Gives an arm these counts, and its prior, at full weight.
function faded.start(arm, its_pulls, its_observations, its_sum)
  local row = {its_pulls, its_observations, its_sum, 1, name = protocol.numerals[arm]}
  rows[arm], memory.changed[row] = row, true
  show(arm)
end

-- Makes the plain model of these counts keep them up.
function faded.kept_by(model)
  local kept = {save = model.save}

  function kept.view(excluded)
    local view = model.view(excluded)
    view.t = math.max(faded.total, 0) + 1
    return view
  end

  function kept.on_pull(arm)
    add(arm, 1, 0, 0)
    model.on_pull(arm)
  end

  function kept.on_cancel(arm, time)
    add(arm, -memory.weight(time), 0, 0)
    model.on_cancel(arm)
  end

  function kept.on_reward(arm, reward, earlier, time)
    local weight = memory.weight(time)
    add(arm, 0, earlier and 0 or weight, weight * (reward - (earlier or 0)))
    model.on_reward(arm, reward, earlier)
  end

  return kept
end

return faded
