-- UCB1 (Auer, Cesa-Bianchi and Fischer 2002): the largest mean + sqrt(alpha ln t / n).
--
-- Like every policy, it is a function of a view (see modules/model.lua) with no untried arm, and
-- its `cost` is its time for one arm, relative to this one's. A policy without chance has an
-- `index`, for modules/ranking.lua; `rises_with_t` also admits it to modules/shortlist.lua. Any
-- other has `choose`, and sets `is_random` unless it gives two arms for a coin to decide between.
local sqrt, log = math.sqrt, math.log

local policy = {cost = 1, rises_with_t = true}

function policy.index(view, parameters)
  local exploration = parameters.alpha * log(view.t)
  return function(n, mean) return mean + sqrt(exploration / n) end
end

return policy
