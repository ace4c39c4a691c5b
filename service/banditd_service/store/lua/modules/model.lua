-- Turns what has happened into what a policy sees. Its twin is stats/model.py. A view is:
--
--   eligible   the arms to choose among, in order
--   untried    the first of them with no evidence, if there is one
--   n, mean    by arm: the weight of its evidence in pulls, and its mean in scaled rewards
--   t          all weight, with the pull being decided
--   outstanding   whether any pull in the ledger lacks its reward
--   pull_n, pull_worth   what one more pending pull would add to an arm's n, and its scaled worth
--              in the arm's mean. It has none if it would leave the mean alone
--   variance, dispersion   of the rewards, if the policy needs them; see spread.lua
--
-- The ledger has counted an event before the model hears of it. A model has:
--
--   view(a set of excluded arms or nil, VALUES)
--   on_pull(arm, VALUES, KIND), straight after the request's view
--   on_cancel(arm, the decision's time, VALUES, KIND)
--   on_reward(arm, reward, the one that it replaces under a sum, the decision's time, VALUES, KIND)
--   save()
--   is_ledger, if it adds nothing to the ledger. It then always gives the same view, and calls any
--              `on_change(arm)` that is put there
--
-- The model of a plain experiment is its ledger. Each setting wraps that in another model.
local experiment = require('experiment')
local ledger = require('ledger')

local head, settings = experiment.head, experiment.settings
local memory = (settings.fades or settings.needs_spread) and require('memory')
-- The counts that the model goes by: the ledger's, or those faded by age.
local tallies = settings.fades and require('faded') or ledger
local offset, scale, is_bounded = settings.offset, settings.scale, settings.is_bounded
local pulls, mean_of, means = tallies.pulls, tallies.mean, experiment.list_by_arm()
local view = {
  n = pulls, mean = means, t = 0, eligible = false, untried = false, outstanding = false,
  pull_n = 1, pull_worth = not settings.ignore_missing and (settings.default - offset) / scale,
  on_change = false,
}
local observed = 0 -- all the ledger's observations, from the first view on
local active, tried = nil, 0 -- the first so many active arms are known to have pulls

local function rescale(arm)
  if not active then return end -- the first view will see to it
  local mean = (mean_of(arm) - offset) / scale
  if is_bounded then -- rounding may step outside the range
    if mean < 0 then mean = 0 elseif mean > 1 then mean = 1 end
  end
  means[arm] = mean
  if view.on_change then view.on_change(arm) end
end

local function narrow_view(excluded)
  local eligible, count, untried = {}, 0, nil
  for i = 1, #active do
    local arm = active[i]
    if not excluded[arm] then
      count = count + 1
      eligible[count], untried = arm, untried or pulls[arm] == 0 and arm
    end
  end
  experiment.work = experiment.work + #active
  view.eligible, view.untried = eligible, untried
end

-- Called for each item, and good until the model is next called. Only what is true of every
-- request is kept between items: which arms are active, and how many of those have pulls.
local function view_for_request(excluded)
  if not active then
    active = tallies.load_active_arms()
    local observations = ledger.observations
    for arm = 1, #pulls do
      rescale(arm)
      observed = observed + observations[arm]
    end
  end
  local untried = active[tried + 1]
  while untried and pulls[untried] > 0 do
    tried = tried + 1
    untried = active[tried + 1]
  end
  view.eligible = active
  view.untried = untried or false
  local all_pulls = head.rounds - head.cancelled
  view.t, view.outstanding = all_pulls + 1, all_pulls > observed
  if excluded then narrow_view(excluded) end
  return view
end

local function on_reward(arm, _, earlier)
  if active and not earlier then observed = observed + 1 end
  rescale(arm)
end

local function on_cancel(arm)
  if pulls[arm] == 0 then tried = 0 end
  rescale(arm)
end

local model = {
  view = view_for_request, on_pull = rescale, on_reward = on_reward, on_cancel = on_cancel,
  save = memory and memory.save or function() end,
  is_ledger = not (memory or settings.ignore_missing or settings.priors),
}
if settings.fades then model = tallies.kept_by(model) end
if settings.ignore_missing then model = require('missing')(model, tallies) end
if settings.needs_spread then model = require('spread')(model, tallies) end
if settings.attributes then model = require('segments')(model) end
if settings.priors then model = require('priors')(model, tallies) end
if settings.attributes then model = require('breakdown')(model) end
experiment.model = model
return model
