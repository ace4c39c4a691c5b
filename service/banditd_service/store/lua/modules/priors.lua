-- Adds each arm's prior to a model's view. Its twin is stats/model.py.
local experiment = require('experiment')
local protocol = require('protocol')

-- Takes a model and its tallies.
return function(model, tallies)
  local pulls, means = experiment.settings.priors.pulls, experiment.settings.priors.means
  local weight_of, n, mean, view = tallies.prior_weight, {}, {}, nil

  local function with_priors(excluded, values)
    local own = model.view(excluded, values)
    view = view or setmetatable({n = n, mean = mean}, {__index = own})
    local eligible, own_n, own_mean, t, untried = own.eligible, own.n, own.mean, own.t, false
    for i = 1, #eligible do
      local arm = eligible[i]
      local prior = weight_of and pulls[arm] * weight_of(arm) or pulls[arm]
      if prior < protocol.LEAST_WEIGHT then prior = 0 end
      n[arm], mean[arm], t = own_n[arm] + prior, own_mean[arm], t + prior
      if prior > 0 then mean[arm] = mean[arm] + prior / n[arm] * (means[arm] - mean[arm]) end
      untried = untried or n[arm] == 0 and arm
    end
    experiment.work = experiment.work + 2 * #eligible
    view.t, view.untried = t, untried
    return view
  end

  return setmetatable({view = with_priors}, {__index = model})
end
