# Writes cohort.csv, a simulated cohort, and results.json, which holds R's results for it.
# Run it in this directory, with the packages survival and cmprsk: Rscript make_reference.R
library(survival)
library(cmprsk)

set.seed(1)
n <- 300
d <- data.frame(
  score = round(rnorm(n), 1), age = round(runif(n, 30, 85)), arm = sample(c("control", "drug"), n, TRUE),
  grade = sample(1:3, n, TRUE, c(0.2, 0.5, 0.3)), site = sample(c("a", "b", "c"), n, TRUE), pair = rep(1:100, 3)
)
linear <- 0.5 * d$score + 0.3 * d$grade - 0.3 * d$grade * (d$arm == "drug")
times <- cbind(runif(n, 0, 30), rexp(n, 0.05 * exp(linear)), rexp(n, 0.04 * exp((d$age - 60) / 20)))
d$time <- ceiling(apply(times, 1, min)) # whole numbers, so that every type of outcome is tied
d$status <- apply(times, 1, which.min) - 1
d$entry <- floor(runif(n) * pmin(d$time, 8)) * rbinom(n, 1, 0.6)
d$truth <- rbinom(n, 1, plogis(linear - 0.5))
write.csv(d, "cohort.csv", row.names = FALSE, quote = FALSE)

d$grade <- factor(d$grade)
d$arm <- factor(d$arm)
d$state <- factor(d$status)
d$id <- seq_len(n)
terms <- ~ score + I(age / 10) + arm + grade + arm:grade
x <- model.matrix(terms, d)[, -1]
results <- list()
save_result <- function(name, ...) results[[name]] <<- unname(unlist(list(...)))

# The coefficients and their errors, the drug's effect and error in each grade, and the interaction's Wald test.
save_model <- function(name, beta, covariance) {
  contrasts <- cbind(0, 0, 1, 0, 0, rbind(0, diag(2)))
  save_result(
    name, beta, sqrt(diag(covariance)), contrasts %*% beta, sqrt(diag(contrasts %*% covariance %*% t(contrasts))),
    beta[6:7] %*% solve(covariance[6:7, 6:7], beta[6:7])
  )
}

# Stratified Fine-Gray regression sums crr's score, information and sandwich filling over the strata.
fit_stratified_crr <- function() {
  beta <- rep(0, ncol(x))
  for (iteration in 1:8) {
    fits <- lapply(split(d$id, d$site), function(i) crr(d$time[i], d$status[i], x[i, ], init = beta, maxiter = 0))
    sum_strata <- function(f) Reduce(`+`, lapply(fits, f))
    inverse <- solve(sum_strata(function(fit) fit$inf))
    beta <- beta + drop(inverse %*% sum_strata(function(fit) fit$score))
  }
  list(coef = beta, var = inverse %*% sum_strata(function(fit) fit$inf %*% fit$var %*% fit$inf) %*% inverse)
}

for (delayed in c(FALSE, TRUE)) {
  make_surv <- function(event) if (delayed) Surv(d$entry, d$time, event) else Surv(d$time, event)
  for (stratified in c(FALSE, TRUE)) {
    suffix <- paste0(if (delayed) ", entry", if (stratified) ", strata")
    stratum <- if (stratified) d$site else rep("a", n)
    for (cause in 1:2) {
      y <- make_surv(d$status == cause)
      fit <- coxph(y ~ x + strata(stratum), control = coxph.control(eps = 1e-11))
      save_model(paste0("cox ", cause, suffix), coef(fit), vcov(fit))
      save_result(paste0("cox.zph ", cause, suffix), cox.zph(fit)$table["GLOBAL", "chisq"])
    }
    y <- make_surv(d$status == 1)
    fit <- concordance(y ~ d$score + strata(stratum), reverse = TRUE)
    save_result(paste0("concordance", suffix), fit$concordance, sqrt(fit$var))
    y <- make_surv(d$status > 0)
    log_rank <- if (delayed) { # survdiff takes no entry times. Without ties, this is the same test.
      coxph(Surv(d$entry, d$time + d$id / 1000, d$status > 0) ~ d$grade + strata(stratum), iter.max = 0)$score
    } else {
      survdiff(y ~ d$grade + strata(stratum))$chisq
    }
    save_result(paste0("log-rank", suffix), log_rank)
    if (delayed) {
      long <- finegray(
        Surv(entry, time, state) ~ id + site + strata(stratum), d, id = id, etype = "1"
      )
      long$stratum <- if (stratified) long$site else "a"
      fit <- coxph(
        Surv(fgstart, fgstop, fgstatus) ~ x[id, ] + strata(stratum), long,
        weights = fgwt, cluster = id, ties = "breslow"
      )
    } else {
      save_result(paste0("gray", suffix), cuminc(d$time, d$status, d$grade, stratum)$Tests[, "stat"])
      fit <- if (stratified) fit_stratified_crr() else crr(d$time, d$status, x, gtol = 1e-12, maxiter = 30)
    }
    save_model(paste0("fine-gray", suffix), fit$coef, fit$var)
  }
  suffix <- if (delayed) ", entry"
  y <- make_surv(d$state)
  fit <- summary(survfit(y ~ 1, id = d$id, conf.type = "log-log"), times = c(5, 10, 20))
  save_result(paste0("incidence", suffix), fit$pstate[, 2:3])
  save_result(paste0("incidence interval", suffix), fit$lower[, 2:3], fit$upper[, 2:3])
  y <- make_surv(d$status > 0)
  fit <- summary(survfit(y ~ 1, conf.type = "log-log"), times = c(5, 10, 20))
  save_result(paste0("kaplan-meier", suffix), fit$surv, fit$lower, fit$upper, fit$n.risk)
}

fit <- glm(d$truth ~ x, binomial, control = glm.control(epsilon = 1e-14))
save_model("logistic", coef(fit)[-1], vcov(fit)[-1, -1])
for (name in c("site", "pair")) {
  fit <- clogit(d$truth ~ x + strata(d[[name]]))
  save_model(paste0("logistic, ", name), coef(fit), vcov(fit))
  save_result(paste0("likelihood ratio, ", name), 2 * (fit$loglik[2] - clogit(d$truth ~ x[, -1] + strata(d[[name]]))$loglik[2]))
}

save_result("fisher", fisher.test(rbind(c(1, 6, 2), c(5, 1, 3), c(2, 2, 4)))$p.value)

entries <- sapply(results, function(values) paste(sprintf("%.10g", values), collapse = ", "))
versions <- sprintf('"versions": "survival %s, cmprsk %s"', packageVersion("survival"), packageVersion("cmprsk"))
writeLines(c("{", sprintf('  "%s": [%s],', names(results), entries), paste0("  ", versions), "}"), "results.json")
