-- Makes a decision with no report no evidence. Its twin is stats/model.py, which adds in
-- the same order.
--
-- The ledger's means are then those of the reports. An arm that has none takes the mean of all, and
-- n is the pulls times the share of all pulls that have a report, so a burst still spreads out.
local experiment = require('experiment')

-- Takes the plain model and its tallies.
return function(model, tallies)
  local settings, n = experiment.settings, {}
  local pulls, observations, sums = tallies.pulls, tallies.observations, tallies.sums
  local view_of_ledger = model.view

  function model.view(excluded)
    local view, reports, total = view_of_ledger(excluded), 0, 0
    for arm = 1, #pulls do reports, total = reports + observations[arm], total + sums[arm] end
    local pooled = ((reports > 0 and total / reports or settings.default) - settings.offset)
      / settings.scale
    if settings.is_bounded then pooled = math.min(math.max(pooled, 0), 1) end
    local reported_share, mean = (reports + 1) / view.t, view.mean
    for arm = 1, #pulls do
      n[arm] = pulls[arm] * reported_share
      if observations[arm] == 0 then mean[arm] = pooled end
    end
    experiment.work = experiment.work + 2 * #pulls
    view.n, view.pull_n = n, reported_share
    return view
  end

  return model
end
