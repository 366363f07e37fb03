-- For wrk: posts a chat request of 1 KiB, and reports [median latency in µs, requests a second, failures] as JSON.
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.body = '{"model": "gpt-4o", "messages": [{"role": "user", "content": "' .. string.rep("word ", 190) .. '"}]}'

function done(summary, latency)
  local errors = summary.errors
  local failures = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  local rate = summary.requests * 1e6 / summary.duration
  io.stderr:write(string.format("[%d, %f, %d]", latency:percentile(50), rate, failures))
end
