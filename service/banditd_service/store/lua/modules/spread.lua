-- Adds how noisy the rewards are to a model's view. Its twin, stats/model.py, says what the
-- two figures are. As in the means, a pull is worth the default until its reward arrives, or is
-- left out.
local experiment = require('experiment')
local memory = require('memory')

-- Takes a model and its tallies.
return function(model, tallies)
  local settings = experiment.settings
  local offset, scale = settings.offset, settings.scale
  local default = settings.ignore_missing and 0 or (settings.default - offset) / scale
  local evidence = settings.ignore_missing and tallies.observations or tallies.pulls
  local squares = memory.row('squares', {0})
  local spread = setmetatable({}, {__index = model})

  -- Over all arms: n, n mean and n mean². Each arm's part is replaced as it changes.
  local weight, total, of_means, n_of, mean_of = 0, 0, 0, {}, {}
  local means -- the view's, which the model keeps up

  local function count(arm)
    if not means then return end -- the first view will see to it
    local n, mean = evidence[arm], means[arm]
    local old_n, old_mean = n_of[arm] or 0, mean_of[arm] or 0
    weight, total = weight + (n - old_n), total + (n * mean - old_n * old_mean)
    of_means = of_means + (n * mean * mean - old_n * old_mean * old_mean)
    n_of[arm], mean_of[arm] = n, mean
  end

  local function add(arm, to_squares)
    if to_squares ~= 0 then squares[1], memory.changed[squares] = squares[1] + to_squares, true end
    count(arm)
  end

  function spread.view(excluded)
    local view = model.view(excluded)
    if not means then
      means, experiment.work = view.mean, experiment.work + 4 * settings.arms
      for arm = 1, settings.arms do count(arm) end
    end
    local within = squares[1] - of_means
    view.variance = weight > 0 and (squares[1] - total * total / weight) / weight or 0
    view.dispersion = (within > 0 and within + 1 or 1) / (total - of_means + 1)
    return view
  end

  function spread.on_pull(arm)
    model.on_pull(arm)
    add(arm, default * default)
  end

  function spread.on_cancel(arm, time)
    model.on_cancel(arm, time)
    add(arm, -memory.weight(time) * default * default)
  end

  function spread.on_reward(arm, reward, earlier, time)
    model.on_reward(arm, reward, earlier, time)
    local scaled, was = (reward - offset) / scale, earlier and (earlier - offset) / scale or default
    add(arm, memory.weight(time) * (scaled * scaled - was * was))
  end

  -- For an experiment that has not kept its squares: they become those of this noise.
  function spread.start(noise)
    spread.view()
    squares[1], memory.changed[squares] = of_means + noise * (total - of_means), true
  end

  return spread
end
