-- KL-UCB (Garivier and Cappé 2011): the largest q with n kl(mean, q) <= ln t.
local kl, log, sqrt = require('divergence'), math.log, math.sqrt

local policy = {cost = 3, is_lazy = true}

-- kl is convex and rising in q, so from above the root a step cannot overshoot.
local function newton_step(p, q, allowed)
  return (kl(p, q) - allowed) * q * (1 - q) / (q - p)
end

local function upper_bound(p, allowed)
  if p >= 1 then return 1 end
  if p <= 0 then return 1 - math.exp(-allowed) end
  -- By Jensen's inequality, kl >= (q - p)^2 / 2x(1 - x) with x = (p + 2q) / 3.
  local skew, scale = 2 / 3 * allowed * (1 - 2 * p), 1 + 8 / 9 * allowed
  local q = p + (skew + sqrt(skew * skew + 2 * allowed * p * (1 - p) * scale)) / scale
  if q - p > 1 - q then -- near 1, -p ln q >= 0 gives a closer start
    q = math.min(q, 1 - (1 - p) * math.exp((p * log(p) - allowed) / (1 - p)))
  end
  for _ = 1, 50 do
    if q >= 1 or q <= p then break end
    local step = newton_step(p, q, allowed)
    q = q - step
    if step < 1e-7 * (q - p) * (1 - q) + 1e-16 then break end -- the next would be under 1e-14
  end
  return q
end

function policy.index(view)
  local log_t, solved_n, solved_mean, solved = log(view.t), nil, nil, nil

  return function(n, mean, bar, side_only)
    if n == solved_n and mean == solved_mean then return solved end
    local allowed, q = log_t / n, bar - 1e-11 -- below any rounding error
    if mean < q then
      -- Most arms are below the bar, and then one step down from it is answer enough.
      local step = newton_step(mean, q, allowed)
      if step > 0 or side_only and step < -1e-10 then return q - step end
    end
    solved_n, solved_mean, solved = n, mean, upper_bound(mean, allowed)
    return solved
  end
end

return policy
