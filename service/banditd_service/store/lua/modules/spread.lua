-- Adds the variance of all scaled rewards to a model's view. Its twin is stats/model/spread.py,
-- which adds in the same order and so gets the same bits. As in the means, a pull is worth the
-- default until its reward arrives, or is left out.
local experiment = require('experiment')
local protocol = require('protocol')

-- Takes a model, and the context of serve.lua.
return function(model, context)
  local settings = context.settings
  local offset, scale = settings.offset, settings.scale
  local default = settings.ignore_missing and 0 or (settings.default - offset) / scale
  local stored = experiment.get(context, 'meta', 'model') or '0 0'
  local total, squares = protocol.read('meta', protocol.READ_SPREAD, stored)
  total, squares = protocol.read_number('meta', total), protocol.read_number('meta', squares)
  local spread, is_changed = {}, false

  function spread.view(excluded)
    local view = model.view(excluded)
    local n = math.max(view.reports or view.t - 1, 1)
    local mean = total / n
    view.variance = squares / n - mean * mean
    return view
  end

  function spread.on_pull(arm)
    total, squares, is_changed = total + default, squares + default * default, true
    model.on_pull(arm)
  end

  function spread.on_cancel(arm)
    total, squares, is_changed = total - default, squares - default * default, true
    model.on_cancel(arm)
  end

  function spread.on_reward(arm, reward, time, earlier)
    local scaled, was = (reward - offset) / scale, earlier and (earlier - offset) / scale or default
    total, is_changed = total + (scaled - was), true
    squares = squares + (scaled * scaled - was * was)
    model.on_reward(arm, reward, time, earlier)
  end

  function spread.save()
    model.save()
    if is_changed then
      experiment.set(context, 'meta', 'model', string.format(protocol.SPREAD, total, squares))
    end
  end

  return spread
end
