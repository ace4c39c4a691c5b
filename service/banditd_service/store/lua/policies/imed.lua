-- IMED (Honda and Takemura 2015): the smallest n kl(mean, best mean) + ln n.
local kl, log = require('divergence'), math.log

local policy = {cost = 3}

function policy.index(view)
  local eligible, mean = view.eligible, view.mean
  local top = 1e-12
  for i = 1, #eligible do
    if mean[eligible[i]] > top then top = mean[eligible[i]] end
  end
  top = math.min(top, 1 - 1e-12)
  return function(n, its_mean) return -(n * kl(its_mean, top) + log(n)) end
end

return policy
